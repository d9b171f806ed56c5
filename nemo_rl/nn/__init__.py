"""Model code that the policy workers and the engines share: loading, attention, recurrences, the head and LoRA."""
