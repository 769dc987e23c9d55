"""The runner: many edited variants of the same prompts, computing only what each edit can change."""
