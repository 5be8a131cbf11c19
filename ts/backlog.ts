import { type Place, Queue, QueuesByTag } from './queue'

export interface Held {
  readonly data: Buffer
  readonly tag: number
  /** What it takes of the window. */
  readonly charge: number
  inOrder?: Place<Held>
  inTag?: Place<Held>
}

/** Messages that have been cut from the inbox and passed over: they had another tag, or did not fit. */
export class Backlog {
  readonly #inOrder = new Queue<Held>()
  readonly #byTag = new QueuesByTag<Held>()

  get size(): number {
    return this.#inOrder.size
  }

  first(tag?: number): Held | undefined {
    return tag === undefined ? this.#inOrder.first?.value : this.#byTag.first(tag)
  }

  push(message: Held): void {
    message.inOrder = this.#inOrder.push(message)
    message.inTag = this.#byTag.push(message.tag, message)
  }

  remove(message: Held): void {
    this.#inOrder.remove(message.inOrder)
    this.#byTag.remove(message.tag, message.inTag)
  }
}
