export interface HeapItem {
  readonly order: number
  /** Where it is in the heap that holds it. */
  heapIndex: number
}

/** The item with the lowest `order` comes first, and any can leave early. */
export class Heap<T extends HeapItem> {
  readonly #items: T[] = []

  get first(): T | undefined {
    return this.#items.length > 0 ? this.#items[0] : undefined
  }

  push(item: T): void {
    this.#settle(item, this.#items.length)
  }

  remove(item: T): void {
    const last = this.#items.pop() as T
    if (last !== item) this.#settle(last, item.heapIndex)
  }

  /** Moves the hole at `index` up or down to where the item belongs. */
  #settle(item: T, hole: number): void {
    const items = this.#items
    let index = hole
    while (index > 0 && items[(index - 1) >> 1].order > item.order) {
      this.#put(items[(index - 1) >> 1], index)
      index = (index - 1) >> 1
    }
    for (let child = 2 * index + 1; child < items.length; child = 2 * index + 1) {
      if (child + 1 < items.length && items[child + 1].order < items[child].order) child++
      if (items[child].order >= item.order) break
      this.#put(items[child], index)
      index = child
    }
    this.#put(item, index)
  }

  #put(item: T, index: number): void {
    this.#items[index] = item
    item.heapIndex = index
  }
}
