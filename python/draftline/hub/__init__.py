"""From a model's name to a file on this machine: the Hugging Face hub and the cache."""
