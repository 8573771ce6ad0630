"""The API's services, and the names that their RPCs have in Python."""

import re

from trainshape.v1 import catalog_pb2, planning_pb2, selection_pb2

CATALOG = catalog_pb2.DESCRIPTOR.services_by_name["CatalogService"]
SELECTION = selection_pb2.DESCRIPTOR.services_by_name["SelectionService"]
PLANNING = planning_pb2.DESCRIPTOR.services_by_name["PlanningService"]
SERVICES = (CATALOG, SELECTION, PLANNING)


def snake_case(name: str) -> str:
    return re.sub("(?<=.)(?=[A-Z])", "_", name).lower()
