"""Which encoder and decoder a network has, as the settings ask for and as a saved file records."""

from typing import NamedTuple

from crl.parameters import decoders
from crl.parameters.contacts import ContactSpartan
from crl.parameters.encoder import Encoder
from crl.parameters.network import Network
from crl.parameters.plain_encoders import CnnEncoder, MlpEncoder, PlainEncoder
from crl.parameters.transitions import Sizes
from crl.parameters.warp import Warp
from crl.storage.encoding import Tree

ENCODERS: dict[str, type[Encoder | PlainEncoder]] = {
    "least_squares": Encoder,
    "mlp": MlpEncoder,
    "cnn": CnnEncoder,
}
DECODERS: dict[str, type[decoders.Decoder]] = {
    "spartan": decoders.Spartan,
    "vcd": decoders.Vcd,
    "transformer": decoders.Transformer,
    "mlp": decoders.Mlp,
}
_ALL_DECODERS = DECODERS | {"additive": decoders.AdditiveSpartan, "contacts": ContactSpartan}


class Architecture(NamedTuple):
    """The fields' names are keys of the file format."""

    encoder: str
    decoder: str
    normalize: str = "all"
    read_twice: bool = False
    warp: bool = False

    @classmethod
    def from_settings(cls, recipe: str, encoder: str, decoder: str, normalize: str) -> "Architecture":
        if encoder == "auto":
            encoder = "mlp" if recipe == "paper" else "least_squares"
        elif recipe == "default" and encoder != "least_squares":
            raise ValueError(f'encoder="{encoder}" learns only through a decoder. Pass recipe="paper" too.')
        return cls(encoder, "additive" if (decoder, recipe) == ("spartan", "default") else decoder, normalize)

    @classmethod
    def of(cls, network: Network) -> "Architecture":
        """A fit may have replaced the decoder, or added a warp."""
        encoder, decoder = (
            next(name for name, kind in kinds.items() if type(part) is kind)
            for part, kinds in ((network.encoder, ENCODERS), (network.decoder, _ALL_DECODERS))
        )
        architecture = cls(encoder, decoder, warp=network.warp is not None)
        if not isinstance(network.decoder, decoders.Spartan):
            return architecture
        return architecture._replace(
            normalize=network.decoder.normalize, read_twice=network.decoder.front is None
        )

    @property
    def takes_rules(self) -> bool:
        return _ALL_DECODERS[self.decoder].takes_rules

    def to_tree(self) -> Tree:
        return self._asdict()

    def build(self, sizes: Sizes) -> Network:
        kind = _ALL_DECODERS[self.decoder]
        options = (self.normalize, self.read_twice) if issubclass(kind, decoders.Spartan) else ()
        decoder = kind(sizes, *options)
        return Network(ENCODERS[self.encoder](sizes), decoder, Warp(sizes.params) if self.warp else None)
