"""A form sends what was meant, or says why it cannot."""

import pytest
from playwright.async_api import expect

pytestmark = pytest.mark.long

EVERYWHERE = {
    "12,50": "12.50",
    "12.50": "12.50",
    " 12 ": "12",
    "0,125": "0.125",
    ",5": "0.5",
    "007": "7",
    "-3,5": "-3.5",
    "−3": "-3",
    "1.250,50": "1250.50",
    "1,250.50": "1250.50",
    "1 250,50": "1250.50",
    "1\u202f250": "1250",
    "1'250.50": "1250.50",
    "1,25,000": "125000",
    "1.250.000": "1250000",
    "1250,500": "1250.500",
    "١٢٫٥٠": "12.50",
    "１２．５": "12.5",
    "12345678901234567890.01": "12345678901234567890.01",
    **dict.fromkeys(
        ["12,5,0", "1,2.5", "12 50", "1.250,500.1", "€12", "12 TL", "1O", "0x10", "NaN", "-", "1..2", "1²"]
    ),
}


@pytest.mark.parametrize(
    ("locale", "own"), [("en-US", {"1,250": None, "1.250": "1.250"}), ("tr-TR", {"1,250": "1.250", "1.250": None})]
)
async def test_an_amount_is_read_as_it_was_meant_or_refused(site, locale, own):
    await site.ask("a", type="amount")
    visitor = await site.visit("approver-1", locale=locale)
    read = """async (all) => {
        const { readNumber } = await import("./console/forms/numbers.js");
        return Object.fromEntries(all.map((typed) => [typed, readNumber(typed).text ?? null]));
    }"""
    assert await visitor.page.evaluate(read, [*EVERYWHERE, *own]) == EVERYWHERE | own

    [doubtful] = [typed for typed, meaning in own.items() if meaning is None]
    await visitor.type("Your answer", doubtful)
    await visitor.press("Send answer")
    await expect(visitor.card("Pay a?")).to_contain_text(f"{doubtful} could mean 1250 or 1")
    await visitor.type("Your answer", "12,50")
    await expect(visitor.card("Pay a?")).to_contain_text("Read as 12.50")
    await visitor.press("Send answer")
    assert await site.answer_to("a") == "12.50"


async def test_a_long_text_is_never_cut_and_each_objection_stands_by_its_field_in_plain_words(site):
    await site.ask("a", type="claim")
    visitor = await site.visit("approver-1")
    code, amount, reason = (visitor.page.get_by_label(name) for name in ("Code", "Amount", "Reason"))
    await visitor.type("Amount", "0")
    await visitor.type("Reason", "🧶" * 305)
    await visitor.press("Send answer")
    await expect(code).to_have_accessible_description("Fill this in.")
    await expect(code).to_be_focused()
    await expect(amount).to_have_accessible_description("Enter more than 0.")
    await expect(reason).to_have_accessible_description("305 of 300 characters This is 5 characters too long.")
    await expect(reason).to_have_value("🧶" * 305)

    await visitor.type("Code", "a 1")
    await visitor.type("Amount", "0,125")
    await visitor.type("Reason", "🧶" * 298 + "\n.")
    await visitor.press("Send answer")
    await expect(code).to_have_accessible_description(
        "This is not in the expected form. Check it for spaces and unusual characters."
    )
    await expect(visitor.page.get_by_role("alert")).to_be_empty()
    await visitor.type("Code", "A-1 ")
    await visitor.press("Send answer")
    await visitor.press("Correct it")  # no schema tells of decimal places, so only the node's replay objects
    await expect(amount).to_be_focused()
    await expect(amount).to_have_accessible_description("Read as 0.125 Use at most 2 digits after the decimal point.")
    colleague = await site.visit("approver-2")
    await expect(colleague.card("Pay a?")).to_contain_text("This is asked again. Amount: Use at most 2 digits after")
    await visitor.type("Amount", "0,12")
    await visitor.press("Send answer")
    assert await site.answer_to("a") == {"code": "A-1", "amount": "0.12", "reason": "🧶" * 298 + "\n."}


async def test_every_kind_of_field(site):
    await site.ask("a", type="everything")
    visitor = await site.visit("approver-1", way="phone", timezone_id="Asia/Kolkata")
    page = visitor.page

    def group(name):
        return page.get_by_role("group", name=name, exact=True)

    await group("Urgent").get_by_label("No").check()
    await page.get_by_label("Large").check()
    await visitor.type("Weight", "2,5")
    await page.get_by_label("Day", exact=True).fill("2031-02-28")
    await page.get_by_label("Moment").fill("2031-02-28T09:30")
    await visitor.type("Patience", "1,5")
    for number in (1, 2, 3):
        await visitor.press("Add to Lines")
        await visitor.type("Item", f"item {number}", group(f"Lines {number}"))
        await visitor.type("Count", str(number), group(f"Lines {number}"))
    await visitor.press("Remove Lines 2")
    await page.get_by_label("Blue").check()
    await visitor.press("Add to Prices")
    await visitor.type("Name", "__proto__", group("Prices"))
    await visitor.type("Value", "7,40")
    await visitor.choose("Kind of Pay by", "Bank")
    await visitor.type("Account", "12345678901234567891")
    await visitor.type("Name", "leaf", group("Tree"))
    await page.get_by_label("Fill in: Parent").check()
    await group("Tree").get_by_label("Name").last.fill("root")
    await visitor.type("Extra", "{bad}")
    await visitor.press("Send answer")
    await expect(page.get_by_label("Extra")).to_be_focused()
    await visitor.type("Extra", '{"n": [1]}')
    await page.get_by_label("Note").fill("")

    # There and back again loses nothing.
    await visitor.press("Edit as JSON")
    assert "12345678901234567891" in await page.get_by_label("JSON").input_value()
    await visitor.press("Back to the form")
    await visitor.press("Send answer")
    assert await site.answer_to("a") == {
        "urgent": False,
        "size": "large",
        "weight": 2.5,
        "day": "2031-02-28",
        "moment": "2031-02-28T09:30:00+05:30",
        "patience": "P1DT12H",
        "lines": [{"item": "item 1", "count": 1}, {"item": "item 3", "count": 3}],
        "colours": ["blue"],
        "prices": {"__proto__": "7.40"},
        "pay_by": {"kind": "bank", "account": 12345678901234567891},
        "tree": {"name": "leaf", "parent": {"name": "root", "parent": None}},
        "extra": {"n": [1]},
        "note": "",
        "maybe": None,
    }


async def test_a_tools_approval_and_a_question_of_no_type(site):
    for name in ("send", "wire"):
        await site.ask(name, {"tool": name, "args": {"to_account": 12345678901234567891}, "call_id": "1"}, type="tool")
    await site.ask("untyped", type="any")
    visitor = await site.visit("approver-1")
    await expect(visitor.card("Let the agent use “send”?")).to_contain_text("To account12345678901234567891")
    await visitor.press("Approve", visitor.card("“send”"))
    await visitor.press(visitor.card("“wire”").get_by_text("Add details"))
    await visitor.type("Reason", "Too much", visitor.card("“wire”"))
    await visitor.press("Reject", visitor.card("“wire”"))
    await visitor.press("Send answer")
    await expect(visitor.card("untyped")).to_contain_text("Choose a kind.")
    await visitor.choose("Kind of Your answer", "Yes or no")
    await visitor.card("untyped").get_by_role("radio", name="No").check()
    await visitor.press("Send answer")
    answers = [await site.answer_to(name) for name in ("send", "wire", "untyped")]
    assert answers == [True, {"approve": False, "reason": "Too much", "args": None}, False]
