"""Tool calls: one table of formats drives the prompt, the grammar and the streaming parser."""
