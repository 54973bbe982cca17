// What needs no server: the switch between light and dark. Shared by the dashboard and the report.
function stepscopeLocally(event) {
  const target = event.target
  if (target.closest("[data-theme-switch]") && event.type === "click") {
    const page = document.documentElement
    const prefersDark = matchMedia("(prefers-color-scheme: dark)").matches
    const isDark = page.dataset.theme ? page.dataset.theme === "dark" : prefersDark
    page.dataset.theme = isDark ? "light" : "dark"
    try { localStorage.setItem("stepscope-theme", page.dataset.theme) } catch {}
  }
}
try {
  document.documentElement.dataset.theme ||= localStorage.getItem("stepscope-theme") ?? ""
} catch {}
