"""The plugins for stock inference engines: a folder for each engine, and what they share."""
