const byText = new Intl.Collator(undefined, { numeric: true }).compare;
const key = (row, column) => row.cells[column].dataset.key ?? row.cells[column].textContent.trim();
const number = (text) => Number(text.split(/ [±(]|%| rows?/)[0].replaceAll(",", ""));

for (const button of document.querySelectorAll("th button")) {
  button.addEventListener("click", () => {
    const heading = button.parentElement, table = heading.closest("table");
    const sign = heading.getAttribute("aria-sort") === "ascending" ? -1 : 1;
    for (const other of heading.parentElement.cells) other.removeAttribute("aria-sort");
    heading.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
    const rows = [...table.tBodies[0].rows].sort((first, second) => {
      const [a, b] = [first, second].map((row) => key(row, heading.cellIndex));
      return sign * (number(a) - number(b) || byText(a, b));
    });
    table.tBodies[0].append(...rows);
  });
}
