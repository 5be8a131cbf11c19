import { Queue, type QueueEntry, QueuesByTag } from '../common/queue'

/** A pending `receive`, `receiveMany`, `receiveInto`, or step of an iterator. */
export interface Waiter {
  readonly tag?: number
  readonly target?: Uint8Array
  readonly wantsAll?: boolean
  /** Takes a message. With a `target`, `data` is the part of it that has been filled. */
  take(data: Buffer | Uint8Array, tag: number): void
  fail(error: unknown): void
  /** What it does in place of `fail` when the messages have come to a proper end. */
  finish?(): void
  age?: number
  entry?: QueueEntry<Waiter>
  stopWatching?(): void
}

export class Waiters {
  readonly untagged = new Queue<Waiter>()
  readonly #tagged = new QueuesByTag<Waiter>()
  size = 0
  #nextAge = 0

  get hasTagged(): boolean {
    return this.size > this.untagged.size
  }

  add(waiter: Waiter): void {
    waiter.age = this.#nextAge++
    waiter.entry = waiter.tag === undefined ? this.untagged.push(waiter) : this.#tagged.push(waiter.tag, waiter)
    this.size++
  }

  remove(waiter: Waiter): void {
    if (!waiter.entry?.isQueued) return
    if (waiter.tag === undefined) this.untagged.remove(waiter.entry)
    else this.#tagged.remove(waiter.tag, waiter.entry)
    waiter.stopWatching?.()
    this.size--
  }

  /** The oldest that takes a message with this tag. */
  oldestFor(tag: number): Waiter | undefined {
    const any = this.untagged.first?.value
    const exact = this.hasTagged ? this.#tagged.first(tag) : undefined
    return any && exact ? ((any.age ?? 0) < (exact.age ?? 0) ? any : exact) : (any ?? exact)
  }

  all(): Waiter[] {
    const all = []
    for (const queue of [this.untagged, ...this.#tagged.queues.values()]) {
      for (let entry = queue.first; entry; entry = entry.next) all.push(entry.value)
    }
    return all
  }
}
