"""EC2E runs ordinary HTCondor jobs on Amazon EC2."""

import sys

from ec2e.renamed import OldNameFinder

__version__ = "0.2.0"

sys.meta_path.insert(0, OldNameFinder)
