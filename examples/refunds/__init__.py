"""A refund service: two approvers, a deadline, and a payout that happens once."""
