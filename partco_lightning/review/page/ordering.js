// The order of a view's images. It is fixed when the view opens, so that an edit shuffles nothing.
import { post } from "./api.js";

export class Ordering {
  #rows = [];
  #values = new Map(); // each row's certainty, or its time

  constructor(by) {
    this.by = by;
  }

  valueOf(row) {
    return this.#values.get(row);
  }

  covers(rows) {
    return rows.every((row) => this.#values.has(row));
  }

  // Newcomers go to the end. An image that comes back finds its old place.
  async add(rows) {
    const newcomers = rows.filter((row) => !this.#values.has(row));
    const ordered = await post("api/order", { rows: newcomers, by: this.by });
    ordered.rows.forEach((row, place) => {
      if (!this.#values.has(row)) this.#rows.push(row);
      this.#values.set(row, ordered.values[place]);
    });
  }

  rowsWhere(test) {
    return this.#rows.filter(test);
  }
}
