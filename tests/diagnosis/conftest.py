import sys

from support import ROOT

# The scripted runs and the faults are those of the accuracy benchmark.
sys.path.append(str(ROOT))
