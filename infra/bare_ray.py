"""Ray's command line without the dashboard and its agents, which open ports and ask cloud metadata services."""

from marin.executor.backends.ray_setup import only_essential_processes
from marin.overrides import loopback

if __name__ == "__main__":
    loopback.apply(one_machine=False)
    from ray.scripts.scripts import main

    with only_essential_processes():
        main()
