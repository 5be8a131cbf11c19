import { errorAt } from '../common/errors'
import type { Address } from '../common/types'

const MOST_TAGS = 2 ** 20

/** The messages that are to be dropped as they come, counted by tag. */
export class Discards {
  readonly #counts = new Map<number, number>()

  get size(): number {
    return this.#counts.size
  }

  add(tag: number, address: Address): void {
    const count = this.#counts.get(tag) ?? 0
    if (count === 0 && this.size >= MOST_TAGS)
      throw errorAt(address, 'ENOMEM', `${MOST_TAGS} discarded tags are waiting for messages that have not come`)
    this.#counts.set(tag, count + 1)
  }

  /** Returns whether a message with this tag is to be dropped, and counts it as dropped. */
  take(tag: number): boolean {
    const count = this.#counts.get(tag)
    if (count === undefined) return false
    if (count === 1) this.#counts.delete(tag)
    else this.#counts.set(tag, count - 1)
    return true
  }
}
