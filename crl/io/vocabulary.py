"""What the names and the units of columns say. Nothing here looks at a column's cells."""

import re
import unicodedata
from enum import IntEnum

from crl.io.names import fold

HOUR, DAY = 3600.0, 86400.0
YEAR = 365.25 * DAY
MONTH = YEAR / 12
SECONDS = {
    word: seconds
    for seconds, spellings in {
        1e-15: "fs femtosecond femtoseconds",
        1e-12: "ps picosecond picoseconds",
        1e-9: "ns nsec nsecs nanos nanosec nanosecond nanoseconds",
        1e-6: "us μs usec usecs μsec micros microsec microsecond microseconds",
        1e-3: "ms msec msecs millis millisec millisecond milliseconds",
        1.0: "s sec secs second seconds sek sekunden secondes segundos",
        60.0: "min mins minute minutes minuten minutos",
        1e3: "ks",
        HOUR: "h hr hrs hour hours stunden heures horas",
        DAY: "d day days doy tag tage jour jours dia dias",
        7 * DAY: "wk week weeks",
        MONTH: "month months",
        YEAR: "yr yrs year years jahr",
    }.items()
    for word in spellings.split()
}
_TIME = re.compile(
    r"time(stamps?|points?)?|datetime|date|stamp|elapsed|unix(time)?|utc|(up|run|sim)time"
    r"|(uhr)?zeit(stempel|punkt)?|datum|tiempo|fecha|tijd|tid|czas|время|时间|時間"
)
# These name the time only beside one of the words above, or where the column rises.
_MAYBE_TIME = ("epoch", "temps", "tempo", "heure", "hora", "ts", "clock", "times", "tout")
_NUMBERED = r"( ?(id|idx|index|no\.?|nr\.?|num|number|#))?"
_TRIALS = "trial|recording|trajectory|run|episode|sequence|session|sweep|replicate|well"
_SUBJECTS = (
    "animal|mouse|rat|monkey|fish|fly|bird|chick|cow|pig|dog|worm|larva|plant"
    "|participant|patient|person|donor|volunteer|individual|specimen|subject|subj"
)
TRIAL = re.compile(rf"({_TRIALS}|track|subject){_NUMBERED}|id")
SUBJECT = re.compile(rf"({_SUBJECTS}|particle)({_NUMBERED}| ?name)|pid")
# These change within a recording, and begin no new one.
PHASE = re.compile(
    r"(.* )?(phase|stage|epoch|period|state|status|mode|event|marker|stimulus|behaviou?r|comment|note)s?"
)
FRAME = re.compile(rf"(frame|step|sample|index|row){_NUMBERED}|#")
COUNTER = re.compile(
    rf"(record|scan|cycle|packet|point|line|obs|seq|tick|iter|iteration|data ?point|reading){_NUMBERED}"
    r"|frames|rownames|rowid|id|serial|[ikn]|.*\.coords|level 0|\.\.\.1|time ?step|index.*"
    r"|.*(counter|idx|index)|((sample|frame|packet|row|loop) ?)?count|(.*[ .])?(no\.?|nr\.?|num(ber|mer)?)"
)
# As in "Trial 2.x" and "x_rep2": the recording's label, with the variable before or after it.
NUMBERED_TRIAL = re.compile(
    rf"(?i)(?:(?P<before>.+?)[ .:_-]+)??(?P<label>(?:{_TRIALS}|rep|repeat)[ ._#-]*[a-p]?\d+)"
    r"(?:[ .:_-]+(?P<after>.+))?"
)
NUMBERED_SUBJECT = re.compile(rf"({_SUBJECTS}|sample|cell|roi)[ .#-]*\d+")
WELL = re.compile(r"([A-P])(0?[1-9]|1\d|2[0-4])")
_UNIT = re.compile(
    r"[(\[].*[)\]]|-+|1|(1/)?([GMkhdcmμunp]?(m|s|g|N|V|A|W|J|K|T|S|L|l|M|Ω|Hz|Pa|Nm|bar|mol|Ohm|rad)|°[CF]?|%.*"
    r"|(?i:deg.*|rpm|bpm|psi|px|pixels?|dB.*|pp[mb]|lux|lbf?|in|ft|mmHg|a\.?u\.?|counts?|knots?"
    r"|(kilo|centi|milli|micro)?(met(er|re)|gram|newton|volt|amp(ere)?|watt|ohm|pascal)s?|celsius|kelvin))"
    r"([/*^·].*|[23])?"
)
# The parts of a date, as weather services name them. "mm" is the month or the minute, by its place.
DATE_PARTS = {"yyyy": YEAR, "yy": YEAR, "mo": MONTH, "mon": MONTH, "dd": DAY, "hh": HOUR, "ss": 1.0}


class Naming(IntEnum):
    """How plainly a name says that its column is the time."""

    NOT = 0
    BY_UNIT = 1  # "age (days)"
    IN_PART = 2  # "sim_time", "reaction time", "Day"
    LETTER = 3  # "t", "T_s"
    PLAIN = 4  # "Time (s)"


def words(name: str) -> list[str]:
    return re.findall(r"[^\W\d]+|\d+", fold(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)))


def is_unit(cell: str) -> bool:
    return _UNIT.fullmatch(unicodedata.normalize("NFKC", cell)) is not None or fold(cell) in SECONDS


def unit_in_name(name: str) -> str:
    return found[1].strip() if (found := re.search(r"[(\[]([^(\[]*)[)\]]\s*$", name)) else ""


def seconds_in(text: str) -> float | None:
    """The length of the last unit of time that is named."""
    unit = next((SECONDS[word] for word in reversed(words(text)) if word in SECONDS), None)
    count = re.fullmatch(r"(1/)?([1-9]\d*|0\.\d*[1-9]) ?[^\W\d]+", text)  # As in "10 ms" and "1/50 s".
    return unit * float(count[2]) ** (-1 if count[1] else 1) if unit and count else unit


def has_time_word(name: str) -> bool:
    return any(_TIME.fullmatch(word) for word in words(name))


def names_a_clock(name: str) -> bool:
    """Whether a row that holds this cell names the columns, rather than giving their units."""
    return has_time_word(name) or words(name)[:1] == ["t"] or FRAME.fullmatch(fold(name)) is not None


def time_naming(name: str, unit: str = "") -> Naming:
    parts, unit = words(name), fold(unit or unit_in_name(name))
    rest = [word for word in parts if word not in SECONDS]
    if rest == ["t"] and parts[0] == "t" and (not unit or unit in SECONDS):
        return Naming.PLAIN if unit else Naming.LETTER
    if parts and all(_TIME.fullmatch(word) or word in ("epoch", "of", "in") for word in rest):
        if has_time_word(name) or parts in (["seconds"], ["epoch"]):
            return Naming.PLAIN
        return Naming.IN_PART if len(name) > 1 and parts != ["min"] else Naming.BY_UNIT
    if has_time_word(name) or (parts and parts[0] in _MAYBE_TIME and unit in SECONDS):
        return Naming.IN_PART
    if re.match("t[ _][a-z]", name):  # As in t_sim. T_out is a temperature.
        return Naming.BY_UNIT
    in_seconds = unit in SECONDS or any(word in SECONDS and len(word) > 1 for word in parts[-1:])
    return Naming.BY_UNIT if ("/" not in name and in_seconds) or fold(name) in _MAYBE_TIME else Naming.NOT
