"""``wrap``: the entry point that guards a model's own calls, so that its loop need not change."""
