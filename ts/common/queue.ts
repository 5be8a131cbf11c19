/**
 * V8 may decide to make all objects of one literal in its old generation. An entry there would keep its value alive until the next
 * full collection, long after it has left its queue. V8 never decides that for a class.
 */
export class QueueEntry<T> {
  readonly value: T
  previous: QueueEntry<T> | undefined
  next: QueueEntry<T> | undefined = undefined
  isQueued = true

  constructor(value: T, previous: QueueEntry<T> | undefined) {
    this.value = value
    this.previous = previous
  }
}

/** First in, first out, and anything can leave early in constant time. */
export class Queue<T> {
  first: QueueEntry<T> | undefined
  last: QueueEntry<T> | undefined
  size = 0

  push(value: T): QueueEntry<T> {
    const entry = new QueueEntry(value, this.last)
    if (this.last) this.last.next = entry
    else this.first = entry
    this.last = entry
    this.size++
    return entry
  }

  remove(entry: QueueEntry<T> | undefined): void {
    if (!entry?.isQueued) return
    const { previous, next } = entry
    if (previous) previous.next = next
    else this.first = next
    if (next) next.previous = previous
    else this.last = previous
    entry.isQueued = false
    entry.previous = entry.next = undefined
    this.size--
  }

  shift(): T | undefined {
    const first = this.first
    this.remove(first)
    return first?.value
  }

  clear(): void {
    while (this.first) this.shift()
  }

  *values(): Generator<T> {
    for (let entry = this.first; entry; entry = entry.next) yield entry.value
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

  push(tag: number, value: T): QueueEntry<T> {
    const queue = this.queues.get(tag) ?? new Queue<T>()
    this.queues.set(tag, queue)
    return queue.push(value)
  }

  remove(tag: number, entry: QueueEntry<T> | undefined): void {
    const queue = this.queues.get(tag)
    queue?.remove(entry)
    if (queue?.size === 0) this.queues.delete(tag)
  }
}
