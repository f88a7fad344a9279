"""Where Gloo listens. The machines are made up: no socket is opened."""

import os
from types import SimpleNamespace

import pytest

from finetune.runtime import processes

CARDS = {"lo": "127.0.0.1", "docker0": "172.17.0.1"}


class Store(dict):
    def set(self, key, value):
        self[key] = value.encode()


def interface(store, rank, address, names, **environment):
    """What is chosen for one of two processes, on a machine at `address` that resolves host names by `names`."""

    def route(host, port):
        far = names.get(host, host)
        return "127.0.0.1" if far.startswith("127.") else address, far

    cards = {name: [SimpleNamespace(address=each)] for name, each in (CARDS | {f"eth{rank}": address}).items()}
    launch = {"RANK": str(rank), "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "1", "MASTER_ADDR": "first", "MASTER_PORT": "1"}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "environ", launch | environment)
        patch.setattr(processes, "_route", route)
        patch.setattr(processes.psutil, "net_if_addrs", lambda: cards)
        processes.choose_interface(store)
        return os.environ["GLOO_SOCKET_IFNAME"]


@pytest.mark.parametrize("own_name", ["192.0.2.1", "127.0.1.1"])
def test_each_machine_listens_on_the_card_that_leads_to_the_first(own_name):
    store = Store()
    assert interface(store, 1, "192.0.2.2", {"first": "192.0.2.1"}) == "eth1"
    assert interface(store, 0, "192.0.2.1", {"first": own_name}) == "eth0"


def test_one_machine_stays_on_its_loopback_and_the_users_choice_stands():
    assert interface(Store(), 0, "192.0.2.1", {"first": "192.0.2.1"}, LOCAL_WORLD_SIZE="2") == "lo"
    assert interface(Store(), 1, "192.0.2.2", {"first": "192.0.2.1"}, GLOO_SOCKET_IFNAME="ib0") == "ib0"
