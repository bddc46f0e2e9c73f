"""Annotation files, as QuPath, ASAP, ImageScope and NDP.view write them."""

import json


def square(x, y, side):
    return [(x, y), (x + side, y), (x + side, y + side), (x, y + side)]


def feature(*rings, **properties):
    properties = properties or {"objectType": "annotation", "classification": {"name": "Tumor"}}
    geometry = {"type": "Polygon", "coordinates": [[*ring, ring[0]] for ring in rings]}
    return {"type": "Feature", "geometry": geometry, "properties": properties}


def geojson(*features):
    return json.dumps({"type": "FeatureCollection", "features": features})


def asap(*polygons):
    def annotation(group, ring):
        points = "".join(f'<Coordinate Order="{i}" X="{x}" Y="{y}" />' for i, (x, y) in enumerate(ring))
        opening = f'<Annotation Type="Polygon" PartOfGroup="{group}">'
        return f"{opening}<Coordinates>{points}</Coordinates></Annotation>"

    inner = "".join(annotation(*polygon) for polygon in polygons)
    return f"<ASAP_Annotations><Annotations>{inner}</Annotations></ASAP_Annotations>"


def stroke(kind, coordinates, **properties):
    """A QuPath feature that is a point or a line."""
    geometry = {"type": kind, "coordinates": coordinates}
    return {"type": "Feature", "geometry": geometry, "properties": {"name": "Tumor"} | properties}


def region(points, kind=0, text="", value=None, negative=0):
    vertices = "".join(f'<Vertex X="{x}" Y="{y}" Z="0"/>' for x, y in points)
    attribute = f'<Attribute Name="1" Id="0" Value="{value}"/>' if value else ""
    return (
        f'<Region Type="{kind}" Text="{text}" NegativeROA="{negative}">'
        f"<Attributes>{attribute}</Attributes><Vertices>{vertices}</Vertices></Region>"
    )


def layer(*regions, name="", attribute="Description", number=1):
    return (
        f'<Annotation Id="{number}" Name="{name}"><Attributes><Attribute Name="{attribute}" Value=""/>'
        f"</Attributes><Regions>{''.join(regions)}</Regions></Annotation>"
    )


def aperio(*layers):
    return f'<Annotations MicronsPerPixel="0.25">{"".join(layers)}</Annotations>'


def freehand(points, closed=1):
    inner = "".join(f"<point><x>{x}</x><y>{y}</y></point>" for x, y in points)
    return "freehand", f"<closed>{closed}</closed><pointlist>{inner}</pointlist>"


def ndpa(*shapes):
    """`shapes` are (title, type, inner XML). The x and y of a view are not those of its shape."""
    views = (
        f"<ndpviewstate><title>{title}</title><coordformat>nanometers</coordformat><x>7</x><y>7</y>"
        f'<annotation type="{kind}">{inner}</annotation></ndpviewstate>'
        for title, kind, inner in shapes
    )
    return f"<annotations>{''.join(views)}</annotations>"
