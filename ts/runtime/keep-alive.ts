import type { Driver } from './driver'

/** One reason to keep the process alive, which can be given and taken back any number of times. */
export class Hold {
  readonly #driver: Driver
  #isHeld = false

  constructor(driver: Driver) {
    this.#driver = driver
  }

  set(isHeld: boolean): void {
    if (isHeld === this.#isHeld) return
    this.#isHeld = isHeld
    if (isHeld) this.#driver.hold()
    else this.#driver.release()
  }
}
