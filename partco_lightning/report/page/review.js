// What a person has decided. The state is always the run's answer with the edits replayed on it.
class Review {
  constructor(data) {
    this.data = data;
    this.key = `partco-${data.run}`;
    try {
      this.edits = JSON.parse(localStorage.getItem(this.key)) ?? [];
    } catch {
      this.edits = []; // some browsers give local files no storage
    }
    this.replay();
  }

  edit(change) {
    this.edits.push(change);
    this.replay();
  }

  undo() {
    this.edits.pop();
    this.replay();
  }

  replay() {
    this.classes = this.data.classes.map((c, id) => ({ ...c, id, accepted: false, into: null }));
    this.clusters = [...this.data.clusters];
    this.labelled = [...this.data.labelled];
    for (const [action, ...values] of this.edits) this[action](...values);
    for (const c of this.classes) c.members = [];
    this.clusters.forEach((id, image) => this.classes[id]?.members.push(image));
    try {
      localStorage.setItem(this.key, JSON.stringify(this.edits));
    } catch {}
  }

  get living() {
    return this.classes.filter((c) => c.into === null);
  }

  // The class that `id` has become.
  resolve(id) {
    const c = this.classes[id];
    return c.into === null ? c : this.resolve(c.into);
  }

  name(id, name) {
    const namesake = this.living.find((c) => c.id !== id && c.name === name);
    if (namesake) return this.merge(id, namesake.id);
    this.classes[id].name = name;
    this.classes[id].accepted = !this.classes[id].known;
  }

  // Merging vouches for a new class's images, but not for those merely sorted into a known one.
  merge(id, into) {
    const [from, to] = [this.classes[id], this.classes[into]];
    this.clusters.forEach((cluster, image) => {
      if ((cluster === id && !from.known) || (cluster === into && !to.known)) this.labelled[image] = 1;
      if (cluster === id) this.clusters[image] = into;
    });
    from.into = into;
    to.known ||= from.known;
    to.accepted = !to.known;
  }

  // To -1 takes the image out of every class.
  move(image, to) {
    this.clusters[image] = to;
    this.labelled[image] = Number(to >= 0);
  }

  label(image) {
    const c = this.classes[this.clusters[image]];
    return c && (this.labelled[image] || c.accepted) ? c.name : "";
  }

  // Every image has a row, so the file replaces any earlier one.
  csv() {
    const cell = (text) => `"${text.replace(/^(?='*[=+\-@\t\r])/, "'").replaceAll('"', '""')}"`;
    const rows = this.data.paths.map((path, image) => `${cell(path)},${cell(this.label(image))}`);
    return `\ufeffpath,label\r\n${rows.join("\r\n")}\r\n`;
  }
}
