"""GRPO in two processes: a model learns to answer a sum with the number, not with a sentence.

    python examples/grpo.py              # The reward rises.
    python examples/grpo.py --no-refit   # The rollouts keep the first weights, so it stays low.

The rollouts come from a second copy of the model, which learns only through kuberefit.
"""

import argparse
import multiprocessing
import random
import re

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

import kuberefit

QUESTIONS = 2
ANSWERS_EACH = 12
NEW_TOKENS = 3
CLIP = 0.2


def load(name):
    device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device)


def reward(answer, total):
    number = re.match(r"\s*(\d+)", answer)
    return 0.0 if number is None else 0.5 + 0.5 * (int(number[1]) == total)


def log_probabilities(logits, tokens):
    return logits.log_softmax(-1).gather(-1, tokens[..., None])[..., 0]


@torch.no_grad()
def roll_out(name, rendezvous, pipe):
    """The inference side. Answers each batch of prompts with the version that it is told."""
    torch.manual_seed(0)
    model = load(name)
    model.generation_config = GenerationConfig(
        do_sample=True,
        top_k=0,
        max_new_tokens=NEW_TOKENS,
        output_logits=True,
        return_dict_in_generate=True,
    )
    with kuberefit.Receiver(model, rendezvous=rendezvous) as receiver:
        installed = None
        for version, prompts in iter(pipe.recv, None):
            if version != installed:
                installed = receiver.update(version).version
            output = model.generate(torch.tensor(prompts, device=model.device))
            answers = output.sequences[:, -NEW_TOKENS:]
            scores = log_probabilities(torch.stack(output.logits, 1), answers)
            pipe.send((receiver.version, answers.tolist(), scores.tolist()))


def loss(model, prompts, answers, old_scores, rewards):
    """The clipped objective, with each answer measured against the others to its question."""
    prompts, answers, old_scores, rewards = (
        torch.tensor(values, device=model.device)
        for values in (prompts, answers, old_scores, rewards)
    )
    groups = rewards.view(QUESTIONS, ANSWERS_EACH)
    spread = groups.std(1, keepdim=True) + 1e-4
    advantages = ((groups - groups.mean(1, keepdim=True)) / spread).view(-1, 1)
    logits = model(torch.cat([prompts, answers[:, :-1]], 1), logits_to_keep=NEW_TOKENS).logits
    ratios = (log_probabilities(logits, answers) - old_scores).exp()
    clipped = ratios.clamp(1 - CLIP, 1 + CLIP)
    return -torch.min(ratios * advantages, clipped * advantages).mean()


def train(options, rendezvous, pipe):
    model, tokenizer = load(options.model), AutoTokenizer.from_pretrained(options.model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=options.learning_rate, fused=True)
    draw = random.Random(0)
    with kuberefit.Publisher(model, rendezvous=rendezvous) as publisher:
        for step in range(options.steps):
            version = step if options.refit else 0
            if version == step:
                publisher.publish(version)
            pairs = [(draw.randint(1, 4), draw.randint(1, 5)) for _ in range(QUESTIONS)]
            pairs = [pair for pair in pairs for _ in range(ANSWERS_EACH)]
            prompts = [tokenizer.encode(f"Q: What is {a} + {b}?\nA:") for a, b in pairs]
            pipe.send((version, prompts))
            served, answers, scores = pipe.recv()
            texts = tokenizer.batch_decode(answers)
            rewards = [reward(text, a + b) for text, (a, b) in zip(texts, pairs, strict=True)]
            mean, sample = sum(rewards) / len(rewards), f"{pairs[0]} -> {texts[0]!r}"
            print(f"step {step}  rollouts on version {served}  reward {mean:.2f}  {sample}")
            loss(model, prompts, answers, scores, rewards).backward()
            optimizer.step()
            optimizer.zero_grad()


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--learning-rate", type=float, default=1e-5)
    parser.add_argument("--refit", action=argparse.BooleanOptionalAction, default=True)
    options = parser.parse_args()
    spawn = multiprocessing.get_context("spawn")
    ours, theirs = spawn.Pipe()
    with kuberefit.Rendezvous() as rendezvous:
        arguments = (options.model, rendezvous.address, theirs)
        rollouts = spawn.Process(target=roll_out, args=arguments, daemon=True)
        rollouts.start()
        theirs.close()
        train(options, rendezvous.address, ours)
        ours.send(None)
        rollouts.join()


if __name__ == "__main__":
    main()
