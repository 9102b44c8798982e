"""What the criteria share: their bases, implicit derivatives and policy iteration."""
