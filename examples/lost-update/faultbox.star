# A race that ordinary timing hides.
#
#   faultbox test                           passes
#   faultbox test --explore all             finds the lost update
#   LOCK=1 faultbox test --explore all      finds nothing in the fixed counter

determinism(allow = ["clock"])

PORT = int(getenv("PORT", default = "18470"))

counter = service(
    "counter",
    "python3",
    interface("api", "http", PORT),
    args = ["counter.py", PORT, "${FAULTBOX_DATA_DIR}/count"] + (["--lock"] if getenv("LOCK") else []),
)

def eager_client():
    counter.post()

def careful_client():
    # It looks three times first, by when the eager one is long done.
    for _ in range(3):
        counter.get()
    counter.post()

def test_no_update_is_lost():
    parallel(eager_client, careful_client)
    assert_eq(counter.get().data, 2, "an update was lost")
