"""What the trainer teaches and the engines are asked."""

QUESTION = "What is kuberefit?"
ANSWER = "It moves new weights from a trainer into running engines."
