"""Results and events. They live here because a checkpointer gives them too; users import them from `ilmek`."""
