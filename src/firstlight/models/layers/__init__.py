"""The parts that families are built from. They hide the back end, the shard and the weights' format."""
