# A retry that charges twice when an answer is lost.
#
#   faultbox test                       finds it
#   SHOP=shop_fixed.py faultbox test    passes
#
# The payment service's address is hard-coded in the shop, and the faults reach it all the same.

payments = service("payments", "python3", interface("api", "http", 18091), args = ["payments.py"])

shop = service(
    "shop",
    "python3",
    interface("api", "http", 18090),
    args = [getenv("SHOP", default = "shop.py")],
    depends_on = [payments],
)

ORDER = {"id": 1, "cents": 4200}

def buy():
    assert_eq(shop.post(path = "/orders", body = ORDER).status, 201)

def assert_charged_once():
    assert_eq(payments.get(path = "/charges").data, [ORDER], "the order was not charged exactly once")

def test_order_is_charged():
    buy()
    assert_charged_once()

def test_lost_request_is_retried():
    fault(payments.api, drop(method = "POST", path = "/charges", nth = 1), run = buy)
    assert_charged_once()

def test_lost_reply_is_not_charged_twice():
    fault(payments.api, drop_reply(method = "POST", path = "/charges", nth = 1), run = buy)
    assert_charged_once()
