"""Forward passes and generation: batching, recording, and the context that hooks see."""
