// What needs no server: the filmstrip and the theme. Shared by the dashboard and the report.
function stepscopeLocally(event) {
  const target = event.target
  if (target.closest("[data-theme-switch]") && event.type === "click") {
    const page = document.documentElement
    const prefersDark = matchMedia("(prefers-color-scheme: dark)").matches
    const isDark = page.dataset.theme ? page.dataset.theme === "dark" : prefersDark
    page.dataset.theme = isDark ? "light" : "dark"
    try { localStorage.setItem("stepscope-theme", page.dataset.theme) } catch {}
  }
  const frames = target.closest(".frames")
  if (frames && (target.matches("input") || target.matches(".film img"))) {
    const film = [...frames.querySelectorAll(".film img")]
    const slider = frames.querySelector("input")
    slider.value = target === slider ? slider.value : film.indexOf(target)
    const shown = frames.querySelector("figure:last-of-type")
    shown.querySelector("img").src = film[slider.value].src
    shown.querySelector("figcaption").textContent = film[slider.value].title
  }
}
try {
  document.documentElement.dataset.theme ||= localStorage.getItem("stepscope-theme") ?? ""
} catch {}
