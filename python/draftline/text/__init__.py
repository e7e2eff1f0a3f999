"""Text on either side of the token ids: tokenizers, chat templates and streaming."""
