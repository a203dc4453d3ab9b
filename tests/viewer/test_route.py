from tools.support.gateway import user

KEY = "admin-secret"


async def test_the_page_is_the_same_for_everybody_and_holds_no_data(start_gateway):
    async with start_gateway("qwen3", admin_key=KEY) as gateway:
        before = await gateway.request("GET", "/ui", key="")
        gateway.say("Hello")
        await (await gateway.session()).chat([user("Hi")])
        after = await gateway.request("GET", "/ui")
    assert (before.status, before.headers["content-type"]) == (200, "text/html; charset=utf-8")
    assert after.body == before.body
    assert KEY.encode() not in after.body


async def test_the_page_may_call_only_its_gateway_and_cannot_be_framed(gateway):
    policy = (await gateway.request("GET", "/ui")).headers["content-security-policy"]
    rules = dict(rule.split(" ", 1) for rule in policy.split("; "))
    assert rules["default-src"] == rules["frame-ancestors"] == rules["form-action"] == "'none'"
    assert rules["connect-src"] == "'self'"
    assert "unsafe" not in policy


async def test_a_trailing_slash_redirects_within_any_path_prefix(gateway):
    async with gateway.http.get(f"{gateway.url}/ui/", allow_redirects=False) as response:
        assert (response.status, response.headers["location"]) == (307, "../ui")
