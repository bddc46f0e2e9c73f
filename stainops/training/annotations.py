"""Polygons as QuPath (GeoJSON) and ASAP (XML) save them, in pixels of the source's level 0."""

import json
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple
from xml.etree import ElementTree

import numpy as np
import shapely

from stainops.archive.matching import match_names
from stainops.errors import SetupError
from stainops.storage import Entry, Location

MAX_BYTES = 256 << 20
UNCLASSIFIED = "unclassified"

_SUFFIXES = (".geojson", ".json", ".xml")
_MAX_COORDINATE = 1e9
# Camelyon16's groups. None marks an area that is cut out of the others.
_ASAP_GROUPS = {"_0": "Tumor", "_1": "Tumor", "_2": None, "exclusion": None, "none": UNCLASSIFIED}
_ASAP_AREAS = {"polygon", "rectangle", "spline"}
_ASAP_MARKS = {"dot", "pointset", "measurement", "none"}
_GEOJSON_MARKS = {"Point", "MultiPoint", "LineString", "MultiLineString"}


class Region(NamedTuple):
    label: str | None
    """None for a hole."""
    shape: shapely.Geometry


def find_files(folder: Location, slide_ids: Sequence[str]) -> tuple[dict[str, Entry], list[str]]:
    """The annotation file of each slide that has one, and the files that name no slide."""
    single = folder.entry()
    entries = [single] if single else folder.entries()
    files = {
        unicodedata.normalize("NFC", entry.location.key_under(folder) or entry.location.name): entry
        for entry in entries
        if entry.location.name.lower().endswith(_SUFFIXES) and not entry.location.name.startswith(".")
    }
    matches = match_names({key.rpartition(".")[0] for key in files}, slide_ids)
    claims, strays = defaultdict(list), []
    for key in sorted(files):
        if not (match := matches.get(key.rpartition(".")[0])):
            strays.append(key)
        elif len(match.slide_ids) > 1:
            first, second = match.slide_ids[:2]
            raise SetupError(f"{key} fits both {first} and {second}; name it by its slide's whole ID")
        else:
            claims[match.slide_ids[0]].append(key)
    if not claims:
        raise SetupError(f"{folder} has no .geojson, .json or .xml file that is named after a slide")
    for slide_id, keys in claims.items():
        if len(keys) > 1:
            raise SetupError(f"{keys[0]} and {keys[1]} both annotate {slide_id}; keep one in {folder}")
    return {slide_id: files[key] for slide_id, (key,) in claims.items()}, strays


def read_regions(file: Entry) -> tuple[list[Region], int]:
    """A file's regions, and the number of its objects that are none: points, lines and detections."""
    is_xml = file.location.name.lower().endswith(".xml")
    try:
        if file.size > MAX_BYTES:
            raise ValueError(f"it is over {MAX_BYTES >> 20} MiB; export the annotations without detections")
        content = file.location.read()
        found = list(_asap(content) if is_xml else _geojson(json.loads(content)))
    except (ValueError, LookupError, TypeError, AttributeError, ElementTree.ParseError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        kind = "ASAP XML" if is_xml else "QuPath GeoJSON"
        raise SetupError(f"cannot read {file.location} as {kind}: {cause}") from None
    except (RecursionError, OverflowError):
        raise SetupError(f"cannot read {file.location}: its nesting or its numbers are absurd") from None
    regions = [region for region in found if region and region.shape.area > 0]
    return regions, len(found) - len(regions)


def _asap(content: bytes) -> Iterator[Region | None]:
    root = ElementTree.fromstring(content)
    if root.tag != "ASAP_Annotations":
        raise ValueError(f"its root is <{root.tag}>, not <ASAP_Annotations>")
    for annotation in root.iter("Annotation"):
        kind = annotation.attrib["Type"].strip().lower()
        if kind in _ASAP_MARKS:
            yield None
            continue
        if kind not in _ASAP_AREAS:
            raise ValueError(f"it has an annotation of the unknown type {kind!r}")
        points = sorted(annotation.iter("Coordinate"), key=lambda point: int(point.get("Order", 0)))
        # ASAP writes decimal commas where the machine's locale has them.
        ring = [[point.attrib[axis].replace(",", ".") for axis in "XY"] for point in points]
        group = _tidy(annotation.attrib["PartOfGroup"]) or UNCLASSIFIED
        yield Region(_ASAP_GROUPS.get(group.lower(), group), _area(ring))


def _geojson(node: Any, label: str = UNCLASSIFIED) -> Iterator[Region | None]:
    if isinstance(node, list):
        for child in node:
            yield from _geojson(child, label)
    elif not isinstance(node, dict):
        raise ValueError(f"{node!r:.40} is no GeoJSON object")
    elif (kind := node["type"]) == "FeatureCollection":
        yield from _geojson(node["features"])
    elif kind == "GeometryCollection":
        yield from _geojson(node["geometries"], label)
    elif kind == "Feature":
        properties = node.get("properties") or {}
        if node["geometry"] is None or not _is_annotation(node, properties):
            yield None
        else:
            yield from _geojson(node["geometry"], _class_of(properties))
    elif kind in ("Polygon", "MultiPolygon"):
        for rings in [node["coordinates"]] if kind == "Polygon" else node["coordinates"]:
            outline, *holes = map(_area, rings or [[]])
            yield Region(label, outline.difference(shapely.union_all(holes)) if holes else outline)
    elif kind in _GEOJSON_MARKS:
        yield None
    else:
        raise ValueError(f"it has an object of the unknown type {kind!r}")


def _is_annotation(feature: dict[str, Any], properties: dict[str, Any]) -> bool:
    """QuPath has named an object's kind in three ways, from version 0.2 on."""
    kind = str(properties.get("objectType") or properties.get("object_type") or feature.get("id")).lower()
    return not any(word in kind for word in ("detection", "cell", "tile", "tma", "root"))


def _class_of(properties: dict[str, Any]) -> str:
    named = properties.get("classification")
    if isinstance(named, dict):
        named = named["names"] if "names" in named else named["name"]
    if isinstance(named, list):
        named = ": ".join(named)
    if named is None:
        named = properties.get("name")
    return UNCLASSIFIED if named is None else _tidy(str(named)) or UNCLASSIFIED


def _tidy(name: str) -> str:
    tidy = " ".join(unicodedata.normalize("NFC", name).split())
    if any(unicodedata.category(letter) in ("Cc", "Cs") for letter in tidy):
        raise ValueError(f"the class {tidy!r:.60} holds a character that is not text")
    return tidy


def _area(ring: Sequence[Sequence[Any]]) -> shapely.Geometry:
    """What a line encloses. One drawn by hand often crosses itself, and then its loops count too."""
    points = np.array([(x, y) for x, y, *_ in ring], np.float64)
    if not (abs(points) < _MAX_COORDINATE).all():
        raise ValueError("a coordinate is not a number of pixels")
    if len(points) < 3:
        return shapely.Polygon()
    return shapely.make_valid(shapely.Polygon(points), method="structure", keep_collapsed=False)
