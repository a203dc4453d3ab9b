"""A gateway process that can be frozen, or cut from the network."""

import signal

import psutil

from tools.cluster.service import Service


class Replica(Service):
    def __init__(self, *arguments, network, **options):
        super().__init__(*arguments, **options)
        self._network = network

    def freeze(self):
        """Its kernel still takes connections and acknowledges what is sent."""
        self._signal_all(signal.SIGSTOP)

    def thaw(self):
        self._signal_all(signal.SIGCONT)

    def cut_off(self):
        """It runs on, and every packet to or from it is lost, those of Redis and the engines too."""
        assert self._network, "Only a Cluster(own_networks=True) can cut a replica off."
        self._network.cut_off()

    def reconnect(self):
        self._network.reconnect()

    def _signal_all(self, number):
        parent = psutil.Process(self.process.pid)
        for process in (parent, *parent.children(recursive=True)):
            process.send_signal(number)
