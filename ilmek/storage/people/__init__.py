"""Who makes a call, whom a pause or a thread belongs to, and the index that finds them."""
