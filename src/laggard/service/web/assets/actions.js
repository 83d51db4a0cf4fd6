// Gives orders to the server. The token travels only in a header that this script sets, which no other site
// can make a browser send.
{
  const ORDERS = {
    quarantine: { title: "Quarantine", send: "Quarantine", effect: "It leaves service, and stays out until someone releases it. A job that runs there goes on." },
    release: { title: "Release", send: "Release", effect: "It returns to service, and any sweep or repair of it is cancelled." },
    acknowledge: { title: "Acknowledge", send: "Acknowledge", optional: true, effect: "Everyone sees that you have this incident. It stays open." },
    wrong: { title: "This finding is wrong", send: "Mark it wrong", effect: "Its alert ends, a node taken out for it returns, and the model learns from it. You can undo this." },
    undo: { title: "Undo the review", send: "Undo", optional: true, effect: "The finding stands as the detectors report it, and the policy may act on it." },
  };
  const GIVE_UP_MS = 60000;

  const dialog = document.getElementById("order");
  const form = dialog.querySelector("form");
  const field = form.elements;
  const part = (name) => document.getElementById(`order-${name}`);
  const ask = (path, settings) =>
    fetch(new URL(path, location.origin + location.pathname), { cache: "no-store", signal: AbortSignal.timeout(GIVE_UP_MS), ...settings });

  // A browser may refuse to store anything, and then it asks for the token once for each visit.
  const kept = {};
  const attempt = (use) => { try { return use(); } catch { return undefined; } };
  const recall = (name) => attempt(() => localStorage.getItem(`laggard-${name}`) ?? "") ?? kept[name] ?? "";
  const keep = (name, value) => attempt(() => localStorage.setItem(`laggard-${name}`, (kept[name] = value)));

  // What the button said, as it was when pressed; and the unknown node of which the user has been warned.
  let asked, warnedOf;

  function offer(input, shown, text) {
    input.disabled = input.closest("label").hidden = !shown;
    if (text) input.nextElementSibling.textContent = text;
  }

  function askForToken(wanted) {
    part("access").hidden = field.token.disabled = !wanted;
    field.forget.hidden = wanted;
  }

  function say(text, tone) {
    part("answer").textContent = text;
    part("answer").className = tone ? `banner ${tone}` : "";
  }

  function open(wanted) {
    // A dialog that was closed by accident opens again with its reason.
    if (JSON.stringify(wanted) !== JSON.stringify(asked)) form.reset();
    asked = wanted;
    warnedOf = undefined;
    const { title, send, optional, effect } = ORDERS[asked.verb];
    part("title").textContent = title;
    part("subject").textContent = asked.subject ?? "";
    part("effect").textContent = effect;
    part("why").textContent = optional ? "Reason (optional)" : "Reason";
    field.reason.required = !optional;
    field.who.value ||= recall("name");
    offer(field.node, !asked.subject);
    for (const name of ["whole_incident", "force"]) offer(field[name], name in asked, asked[name]);
    askForToken(!recall("token"));
    part("fields").hidden = field.send.hidden = false;
    field.send.textContent = send;
    field.close.textContent = "Cancel";
    say("");
    dialog.showModal();
    describeServer(asked);
  }

  // Asked each time, because the server may have reloaded its config since the page was loaded.
  async function describeServer(own) {
    const server = await ask("web/policy").then((response) => response.json(), () => ({}));
    if (own !== asked || !server.machine) return;
    part("where").textContent = server.print_token ? `To see it, run this on ${server.machine}:` : "It is the LAGGARD_TOKEN that the server was started with.";
    part("cat").textContent = server.print_token;
    if (own.finding) return;
    part("effect").append(server.acts ? " The policy acts, so this reaches the scheduler." : " The policy only observes, so nothing is sent to the scheduler.");
  }

  async function post(order) {
    const token = field.token.disabled ? recall("token") : field.token.value.trim();
    const headers = { "Content-Type": "application/json", Authorization: `Bearer ${token}` };
    const response = await ask("v1/orders", { method: "POST", headers, body: JSON.stringify(order) }).catch(() => {
      throw new Error("The server does not answer. Once it does, see on the page whether the order arrived.");
    });
    if (response.status === 401) {
      keep("token", "");
      askForToken(true);
      field.token.value = "";
      field.token.focus();
      throw new Error("That is not this server's token, so nothing was done.");
    }
    const answer = await response.json().catch(() => ({}));
    if (!response.ok) throw new Error(`Refused: ${typeof answer.detail === "string" ? answer.detail : `the server answers ${response.status}`}.`);
    keep("token", token);
    keep("name", order.who);
    return answer;
  }

  async function send() {
    const order = {
      verb: asked.verb,
      who: field.who.value.trim(),
      reason: field.reason.value.trim(),
      node: asked.node ?? field.node.value.trim(),
      finding: asked.finding,
      force: field.force.checked,
      whole_incident: field.whole_incident.checked,
    };
    if (field.reason.required && !order.reason) throw new Error("Say why: the reason goes into the log.");
    if (!asked.subject && order.node !== warnedOf) {
      const [warning] = (await post({ ...order, dry_run: true })).warnings;
      if (warning) {
        warnedOf = order.node;
        askForToken(false);
        field.send.textContent = "Quarantine it anyway";
        return say(`Not done yet: ${warning.replaceAll("`", "")}`, "soon");
      }
    }
    const answer = await post(order);
    asked = undefined;
    form.reset();
    part("fields").hidden = field.send.hidden = field.forget.hidden = true;
    field.close.textContent = "Close";
    field.close.focus();
    say(answer.summary);
    document.dispatchEvent(new Event("laggard:changed"));
  }

  document.querySelector("main").addEventListener("click", (event) => {
    const button = event.target.closest("button[data-verb]");
    if (button && !field.send.disabled) open({ ...button.dataset });
  });
  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    field.send.disabled = true;
    say("");
    await send().catch((error) => say(error.message, "urgent"));
    field.send.disabled = false;
    // The outcome is shown even to someone who did not wait for it.
    if (!dialog.open) dialog.showModal();
  });
  field.node.addEventListener("input", () => (field.send.textContent = ORDERS.quarantine.send));
  field.close.addEventListener("click", () => dialog.close());
  field.forget.addEventListener("click", () => {
    keep("token", "");
    askForToken(true);
  });
}
