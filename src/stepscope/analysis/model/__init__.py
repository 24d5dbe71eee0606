"""A trace as columns, its call tree and steps, and the digest that sums it up."""
