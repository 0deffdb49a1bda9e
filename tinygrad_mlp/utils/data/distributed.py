"""For programs that import this in case they run on several machines."""

from tinygrad_mlp.support.absent import absent

DistributedSampler = absent("utils.data.DistributedSampler")
