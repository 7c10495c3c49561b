"""What the agent understood: conversations, notes and the brief."""
