"""SGLang's plugin. Every SGLang process imports `hooks`, so this file imports nothing."""
