"""What makes a step a transaction: snapshots, fault location, the audit and events."""
