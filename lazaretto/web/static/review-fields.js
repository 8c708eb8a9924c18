// The controls of a review's form. The server describes the fields, and reads the draft that
// comes back: operations/review_form.py says what a draft is. Nothing is validated here.
//
// A control has an `element`, `read()` for its draft, `part(place)` for a control inside it, and
// `complain(text)`.

const MOST_RADIOS = 7;
const INPUT_TYPES = { date: "date", time: "time", "date-time": "datetime-local" };
const INPUT_MODES = { email: "email", uri: "url" };
const ZONE = /(Z|[+-]\d\d:\d\d)$/;

let lastId = 0;
const newId = () => `lz-field-${++lastId}`;

function make(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children.filter(Boolean));
  return element;
}

// `fields` is the form's table. `label` is for a field that has no name of its own.
export function control(fields, field, draft, label = field.label) {
  const parts = field.parts.map((number) => fields[number]);
  const build = BUILDERS[field.kind] || typed;
  return build({ ...field, label }, draft ?? field.initial, parts, (...given) => control(fields, ...given));
}

// Each fault goes beside the innermost control on its path that can show one.
export function showFaults(root, faults) {
  for (const { path, text } of faults) {
    let target = root;
    let current = root;
    for (const place of path) {
      current = current?.part?.(place);
      if (current?.complain) target = current;
    }
    target.complain(text);
  }
}

export function clearFaults(element) {
  for (const each of element.querySelectorAll(".lz-fault")) each.replaceChildren();
  for (const each of element.querySelectorAll("[aria-invalid]")) {
    each.ariaInvalid = null;
    each.classList.remove("is-invalid");
  }
}

export function focusFirstFault(element) {
  const fault = element.querySelector(".lz-fault:not(:empty)");
  const field = fault?.closest(".lz-field");
  const input = field?.querySelector("input:checked[type=radio]") || field?.querySelector("input, textarea, select, button");
  (field?.matches(".lz-group") ? fault : input || fault)?.focus({ preventScroll: true });
  fault?.scrollIntoView({ block: "center" });
}

// What every control has around its `body`: a caption, a description, a hint and room for faults.
// A set of controls is a fieldset. Otherwise the caption is the label of the first of `inputs`.
function framed(field, body, inputs, { isSet = false, className = "" } = {}) {
  const mark = field.required && make("span", { className: "lz-required", textContent: "required" });
  const about = [field.description, field.hint].filter(Boolean).map((text) => make("div", { className: "lz-about", id: newId() }, text));
  const fault = make("div", { className: "lz-fault", id: newId(), tabIndex: -1 });
  const element = make(isSet ? "fieldset" : "div", { className: `lz-field ${className}` });
  if (mark) mark.ariaHidden = "true";
  if (isSet && field.label) element.append(make("legend", {}, field.label, mark));
  if (!isSet) {
    inputs[0].id = newId();
    const label = make("label", { htmlFor: inputs[0].id }, field.label);
    const isBox = inputs[0].type === "checkbox";
    element.append(make("div", { className: "lz-caption" }, isBox && inputs[0], label, mark));
  }
  element.append(...about, ...body, fault);
  for (const input of inputs) {
    input.setAttribute("aria-describedby", [...about, fault].map((each) => each.id).join(" "));
    if (field.required && input.type !== "checkbox") input.required = true;
  }
  function complain(text) {
    fault.append(make("div", {}, text));
    for (const input of inputs) {
      input.ariaInvalid = "true";
      input.classList.add("is-invalid");
    }
  }
  return { element, complain };
}

function typed(field, draft) {
  if (field.format === "date-time") return moment(field, draft);
  const isLong = field.kind === "json" || (field.kind === "text" && !field.format && !field.short) || draft.includes("\n");
  const input = isLong ? make("textarea", { rows: 2, className: "form-control", value: draft }) : lineOf(field, draft);
  if (field.kind === "json") Object.assign(input, { spellcheck: false, className: "form-control font-monospace" });
  return { ...framed(field, [input], [input]), read: () => textOf(input) };
}

// Numbers are typed as text too: a browser's number field drops the comma of "1,5" without a word.
function lineOf(field, text) {
  const input = make("input", { type: INPUT_TYPES[field.format] || "text", className: "form-control", value: text });
  if (input.value !== text) Object.assign(input, { type: "text", value: text });
  if (field.format in INPUT_MODES) input.inputMode = INPUT_MODES[field.format];
  if (["integer", "number", "decimal"].includes(field.kind) || ["date", "time"].includes(field.format)) input.classList.add("lz-narrow");
  return input;
}

// A date that is half filled in has no value, and must not pass for one that was left empty.
const textOf = (input) => (input.validity.badInput ? "?" : input.value);

function moment(field, draft) {
  const given = draft.match(ZONE)?.[0] || "";
  const shown = draft.slice(0, draft.length - given.length).replace(/(T\d\d:\d\d):00$/, "$1");
  const input = lineOf(field, shown);
  const zones = { "": "No time zone", Z: "UTC", here: `Your time (${Intl.DateTimeFormat().resolvedOptions().timeZone})` };
  zones[given] ??= `UTC${given}`;
  const options = Object.entries(zones).map(([value, text]) => new Option(text, value, false, value === given));
  const zone = make("select", { className: "form-select", ariaLabel: "Time zone" }, ...options);
  function read() {
    const text = textOf(input);
    if (text === shown && zone.value === given) return draft;
    return text && text + (zone.value === "here" ? offsetAt(new Date(text)) : zone.value);
  }
  return { ...framed(field, [make("div", { className: "lz-moment" }, input, zone)], [input]), read };
}

function offsetAt(date) {
  const minutes = -date.getTimezoneOffset();
  const two = (number) => String(Math.floor(number)).padStart(2, "0");
  return `${minutes < 0 ? "-" : "+"}${two(Math.abs(minutes) / 60)}:${two(Math.abs(minutes) % 60)}`;
}

function box(type, label, properties) {
  const input = make("input", { type, className: "form-check-input", ...properties });
  return { input, row: make("label", { className: "lz-option" }, input, make("span", {}, label)) };
}

// The fields of the part that is picked. They are made when first needed, since a type may hold
// itself, and kept, so that looking at another part loses nothing.
function picking(frame, draft, parts, build, picked, labelOf) {
  const made = new Map();
  const room = make("div", { className: "lz-nested" });
  function update() {
    const pick = picked();
    if (pick !== null && !made.has(pick)) {
      made.set(pick, build(parts[pick], pick === draft.pick ? draft.value : null, labelOf(parts[pick])));
    }
    const element = made.get(pick)?.element;
    if (element !== room.firstChild) room.replaceChildren(...(element ? [element] : []));
  }
  frame.element.append(room);
  frame.element.addEventListener("change", update);
  update();
  return { ...frame, part: (pick) => made.get(pick), read: () => ({ pick: picked(), value: made.get(picked())?.read() ?? null }) };
}

function choice(field, draft, parts, build) {
  const labelOf = (part) => (part.kind === "group" ? "" : part.label);
  if (parts.length > MOST_RADIOS) {
    const options = parts.map((part, place) => new Option(part.label, place, false, place === draft.pick));
    const select = make("select", { className: "form-select" }, draft.pick === null && new Option("Choose…", ""), ...options);
    const picked = () => (select.value ? Number(select.value) : null);
    return picking(framed(field, [select], [select]), draft, parts, build, picked, labelOf);
  }
  const name = newId();
  const boxes = parts.map((part, place) => box("radio", part.label, { name, checked: place === draft.pick }));
  const inputs = boxes.map((each) => each.input);
  const picked = () => (inputs.some((each) => each.checked) ? inputs.findIndex((each) => each.checked) : null);
  const rows = make("div", { className: "lz-options" }, ...boxes.map((each) => each.row));
  return picking(framed(field, [rows], inputs, { isSet: true }), draft, parts, build, picked, labelOf);
}

function switched(field, draft, parts, build) {
  const input = make("input", { type: "checkbox", className: "form-check-input", checked: draft.pick === 1 });
  const hint = parts[1].kind === "fixed" ? field.hint : "Tick this to fill it in.";
  return picking(framed({ ...field, hint }, [], [input]), draft, parts, build, () => Number(input.checked), () => "");
}

function choices(field, draft, parts) {
  const boxes = parts.map((part, place) => box("checkbox", part.label, { checked: draft.includes(place) }));
  const inputs = boxes.map((each) => each.input);
  const rows = make("div", { className: "lz-options" }, ...boxes.map((each) => each.row));
  const frame = framed({ ...field, required: field.least > 0 }, [rows], inputs, { isSet: true });
  return { ...frame, read: () => inputs.flatMap((each, place) => (each.checked ? [place] : [])) };
}

function group(field, draft, parts, build) {
  const controls = parts.map((part, place) => build(part, draft[place], part.label || `Part ${place + 1}`));
  const body = make("div", { className: field.label ? "lz-nested" : "" }, ...controls.map((each) => each.element));
  const frame = framed({ ...field, required: false }, [body], [], { isSet: true, className: "lz-group" });
  return { ...frame, part: (place) => controls[place], read: () => controls.map((each) => each.read()) };
}

function list(field, draft, [part], build) {
  const items = [];
  const name = field.label || "Item";
  const rows = make("div");
  const button = (text) => make("button", { type: "button", className: "btn btn-sm btn-outline-secondary" }, text);
  const adding = Object.assign(button("Add"), { ariaLabel: `Add to ${field.label || "the list"}` });
  function renumber() {
    items.forEach((item, place) => {
      const caption = item.element?.querySelector(":scope > legend, :scope > .lz-caption > label");
      if (caption) caption.firstChild.textContent = `${name} ${place + 1}`;
      rows.children[place].lastChild.ariaLabel = `Remove ${name} ${place + 1}`;
    });
  }
  function add(value) {
    const item = build(part, value, name);
    const removing = button("Remove");
    const row = make("div", { className: "lz-item" }, item.element, removing);
    removing.onclick = () => {
      items.splice(items.indexOf(item), 1);
      row.remove();
      changed(adding);
    };
    items.push(item);
    rows.append(row);
    return row;
  }
  function changed(focused) {
    renumber();
    focused.focus();
    rows.dispatchEvent(new Event("input", { bubbles: true }));
  }
  adding.onclick = () => changed(add(null).querySelector("input, textarea, select, button"));
  draft.forEach((value) => add(value));
  renumber();
  const frame = framed({ ...field, required: field.least > 0 }, [rows, adding], [], { isSet: true, className: "lz-group" });
  return { ...frame, part: (place) => items[place], read: () => items.map((each) => each.read()) };
}

const nothing = () => ({ read: () => null });

const BUILDERS = { choice, switch: switched, choices, group, tuple: group, list, map: list, fixed: nothing, omitted: nothing };
