import type { Message } from '../common/types'
import type { Receiver } from './receiver'
import type { Waiter } from './waiters'

const DONE: IteratorReturnResult<undefined> = { value: undefined, done: true }
const NO_DEADLINE = {}

/** Not a generator, which would cost three promises a message. */
export class MessageIterator implements AsyncIterableIterator<Message> {
  readonly #receiver: Receiver
  readonly #pending = new Set<Waiter>()
  #state: 'new' | 'open' | 'done' = 'new'

  constructor(receiver: Receiver) {
    this.#receiver = receiver
  }

  next(): Promise<IteratorResult<Message>> {
    if (this.#state !== 'open') {
      if (this.#state === 'done') return Promise.resolve(DONE)
      this.#state = 'open'
      this.#receiver.iterators++
    }
    const value = this.#receiver.takeAtHand()
    return value ? Promise.resolve({ value, done: false }) : this.#wait()
  }

  #wait(): Promise<IteratorResult<Message>> {
    return new Promise((resolve, reject) => {
      const waiter: Waiter = {
        take: (data, tag) => {
          this.#pending.delete(waiter)
          resolve({ value: { data: data as Buffer, tag }, done: false })
        },
        fail: (error) => {
          this.#stop()
          if (error === DONE) resolve(DONE)
          else reject(error)
        },
        finish: () => waiter.fail(DONE),
      }
      this.#pending.add(waiter)
      this.#receiver.wait(waiter, NO_DEADLINE)
    })
  }

  #stop(): void {
    if (this.#state === 'open') {
      this.#receiver.iterators--
      this.#receiver.dispatchSoon()
    }
    this.#state = 'done'
  }

  /** Leaves the connection open, and its messages for the next reader. */
  async return(): Promise<IteratorResult<Message>> {
    this.#stop()
    for (const waiter of this.#pending) this.#receiver.withdraw(waiter, DONE)
    return DONE
  }

  [Symbol.asyncIterator](): this {
    return this
  }
}
