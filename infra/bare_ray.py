"""Ray's command line without the dashboard and its agents, which open ports and ask cloud metadata services."""

from marin.overrides.ray import only_essential_processes, set_switches

if __name__ == "__main__":
    set_switches(one_machine=False)
    from ray.scripts.scripts import main

    with only_essential_processes():
        main()
