"""The routes of OpenAI's protocol: their request bodies, and their adapters."""
