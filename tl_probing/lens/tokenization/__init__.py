"""From prompts and answers to token ids, with each token's span in the text."""
