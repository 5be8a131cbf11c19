export interface Place<T> {
  readonly value: T
  previous: Place<T> | undefined
  next: Place<T> | undefined
  isQueued: boolean
}

/** First in, first out, and anything can leave early in constant time. */
export class Queue<T> {
  first: Place<T> | undefined
  #last: Place<T> | undefined
  size = 0

  push(value: T): Place<T> {
    const place = { value, previous: this.#last, next: undefined, isQueued: true }
    if (this.#last) this.#last.next = place
    else this.first = place
    this.#last = place
    this.size++
    return place
  }

  remove(place: Place<T> | undefined): void {
    if (!place?.isQueued) return
    const { previous, next } = place
    if (previous) previous.next = next
    else this.first = next
    if (next) next.previous = previous
    else this.#last = previous
    place.isQueued = false
    place.previous = place.next = undefined
    this.size--
  }

  shift(): T | undefined {
    const first = this.first
    this.remove(first)
    return first?.value
  }

  *drain(): Generator<T> {
    while (this.first) yield this.shift() as T
  }
}

/** One queue for each tag that has anything. */
export class QueuesByTag<T> {
  readonly queues = new Map<number, Queue<T>>()

  first(tag: number): T | undefined {
    return this.queues.get(tag)?.first?.value
  }

  push(tag: number, value: T): Place<T> {
    const queue = this.queues.get(tag) ?? new Queue<T>()
    this.queues.set(tag, queue)
    return queue.push(value)
  }

  remove(tag: number, place: Place<T> | undefined): void {
    const queue = this.queues.get(tag)
    queue?.remove(place)
    if (queue?.size === 0) this.queues.delete(tag)
  }
}
