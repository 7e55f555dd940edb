"""Plain UDP. Each datagram is a request."""

from faultbox.model.protocol_rules import Blackhole, Drop, DropReply
from faultbox.model.rules import Delay
from faultbox.protocols.conversation import Codec

CODEC = Codec("udp", matchers=(), actions=(Delay, Drop, DropReply, Blackhole), converse=None)
