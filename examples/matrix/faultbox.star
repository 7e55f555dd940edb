# Each scenario under each fault. One cell of the grid shows a bug.
#
#   faultbox test

SHOP_PORT = 18100

stock = mock_service(
    "stock",
    interface("api", "http", 18101),
    routes = {"GET /items": json_response(body = ["tea"])},
)

shop = service(
    "shop",
    "python3",
    interface("api", "http", SHOP_PORT),
    args = ["shop.py", str(SHOP_PORT)],
    depends_on = [stock],
)

def browse():
    return shop.get(path = "/items")

def order():
    return shop.post(path = "/orders")

disk_full = fault_assumption("disk_full", target = shop, write = deny("ENOSPC", path = "*.log"))
stock_down = fault_assumption("stock_down", target = stock.api, rules = [error(status = 503)])

fault_matrix(
    scenarios = [browse, order],
    faults = [disk_full, stock_down],
    default_expect = expect_error_within(ms = 5000),
    overrides = {(browse, stock_down): lambda answer: answer.data == []},
    exclude = [(browse, disk_full)],
    require_faults_fire = True,
)
