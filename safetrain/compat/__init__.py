"""Every use of a private torch API, by feature. Each has a test that fails when torch changes it.

No import here fails for want of a private name: only the feature that needs it does, when used.
"""
