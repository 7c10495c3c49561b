"""How the saver keeps a thread in the store: its checkpoints, the pieces of their values, and its turns."""
