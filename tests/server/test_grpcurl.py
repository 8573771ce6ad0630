"""grpcurl works with no proto files, and prints the details of errors."""

SELECT = "trainshape.v1.SelectionService/SelectShape"


def test_it_lists_the_services_and_checks_health(starter_server, grpcurl):
    listed = grpcurl(starter_server.target, "list").stdout.split()
    assert {f"trainshape.v1.{name}Service" for name in ("Catalog", "Selection", "Planning")} < set(
        listed
    )
    assert grpcurl(starter_server.target, "grpc.health.v1.Health/Check").json() == {
        "status": "SERVING"
    }


def test_it_selects_a_published_shape_under_its_own_request_id(starter_server, grpcurl):
    request = {"base_model": "Qwen/Qwen3-8B", "accelerator_type": "H100"}
    ran = grpcurl("-H", "x-request-id: job-7", starter_server.target, SELECT, request=request)
    assert ran.status == 0
    for words in ('"NVIDIA_H100_80GB"', '"PUBLISHED"', '"job-7"'):
        assert words in ran.stdout


def test_it_prints_the_details_of_a_miss_and_of_a_bad_snapshot(starter_server, grpcurl):
    request = {"base_model": "Qwen/Qwen3-8B", "accelerator_type": "B200"}
    miss = grpcurl(starter_server.target, SELECT, request=request).stderr
    for words in ("NotFound", '"reason": "NO_TRAINING_CONFIGURATION"', "google.rpc.RequestInfo"):
        assert words in miss
    create = "trainshape.v1.CatalogService/CreateVersion"
    bad = grpcurl(starter_server.target, create, request={"parent": "accounts/a/trainingShapes/b"})
    assert '"field": "snapshot.node_count"' in bad.stderr
